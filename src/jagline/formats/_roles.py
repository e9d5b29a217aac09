"""The usual names of columns by what they hold, and how a chunk's column is found for such a role."""

from dataclasses import dataclass

from jagline.formats._chunk import Chunk, column_key


@dataclass(frozen=True)
class Role:
    """What a column holds, such as the label or the user.

    `names` are its usual names in order of preference, compared as `column_key` does. `option` is the flag with which
    the user names another column.
    """

    names: tuple[str, ...]
    option: str = ""

    def find(self, chunk: Chunk, chosen: str | None = None, *, trained: str | None = None) -> str | None:
        """The chunk's column for this role, or None.

        A name that the user has `chosen` must be there, since a usual name is no stand-in for a misspelt one. Only a
        chunk of JSON rows may lack it, as later rows may have it: call `require` on the last chunk if none did.
        `trained` is the column's name in another file, such as the training file, and is only preferred.
        """
        if not chosen:
            return chunk.find(*self.known_names(trained))
        return chunk.find(chosen) if chunk.has_optional_keys else self.require(chunk, chosen)

    def require(
        self, chunk: Chunk, chosen: str | None = None, *, trained: str | None = None, remedy: str | None = None
    ) -> str:
        """As `find`, but a missing column is an error. It ends with `remedy`, by default the advice to use `option`."""
        if chosen:
            return chunk.require(chosen, remedy=f"Correct {self.option}" if self.option else "")
        if remedy is None:
            remedy = f"Name it with {self.option}" if self.option else ""
        return self.find(chunk, trained=trained) or chunk.require(trained or self.names[0], remedy=remedy)

    def known_names(self, *others: str | None) -> list[str]:
        """`others` and then the usual names: what `read_table(expected=...)` knows a header by."""
        return [*filter(None, others), *self.names]

    def is_usual(self, name: str) -> bool:
        return column_key(name) in map(column_key, self.names)


def is_position(name: str | None) -> bool:
    """Whether a name, such as `column_2`, counts columns instead of naming one."""
    key = column_key(name or "")
    return key.startswith("column") and key[6:].isascii() and key[6:].isdigit()


def _role(names: str, option: str = "") -> Role:
    return Role(tuple(names.split()), option)


ROW_ID = _role("id row_id sample_id instance_id impression_id request_id uuid")
ID_COLUMNS = ROW_ID.names
INDEX = _role("column1 unnamed:0 indexlevel0")  # under which pandas saves its row numbers

# Tables of features. A log's label has fewer names, since `target` there is usually the item to predict.
LABEL = _role("label click clicked is_click is_clicked clk target y", "--label")

# Logs and histories of interactions.
SESSION = _role("session session_id")
USER = _role(
    "user user_id uid reviewer_id customer customer_id visitor visitor_id member_id session session_id", "--user-column"
)
ITEM = _role(
    "item item_id iid parent_asin asin movie_id movie product_id product article_id article sku book_id isbn "
    "song_id track_id video_id business_id candidate aid",
    "--item-column",
)
TIME = _role(
    "timestamp unix_review_time time ts datetime event_time unix_time created_at date event_date", "--time-column"
)
RATING = _role("rating overall stars", "--rating-column")
CATEGORY = _role(
    "categories category category_id category_ids genres genre cate cate_id cat attributes", "--category-column"
)
TAGS = _role("tags tag")
HISTORY = _role("history hist sequence item_sequence items item_ids item_id_list", "--history-column")
HISTORY_CATEGORIES = _role("history_categories")
EXCLUDE = _role("exclude")
CLICK = _role("label click clicked is_click clk", "--label-column")

# Texts and images with a class each. `Unnamed: 0` is the index that pandas writes.
CLASS = _role("label class target category sentiment labels y digit topic intent", "--label")
TEXT = _role("text sentence review content body message comment document tweet", "--text-column")
PIXELS = _role("pixels image img")
EXAMPLE_ID = Role((*ROW_ID.names, "image_id", "idx", "index", "Unnamed: 0"))

# Documents and their summaries.
DOCUMENT = _role("text article document src story body content source", "--text-column")
SUMMARY = _role("summary highlights abstract tgt target reference summaries", "--summary-column")

# Stories: a row for each story, or for each sentence and character. In the latter, `story` holds the id.
STORY_ID = _role("story_id id")
STORY_TEXT = _role("sentences text story sentence1")
CAST = _role("characters")
SENTENCE_STORY = _role("story_id story id")
SENTENCE_NUMBER = _role("line line_number linenum sentence_number sentence_index")
SENTENCE = _role("sentence text")
CHARACTER = _role("character char")
LABEL_LIST = _role("labels label")

"""Raw columns in, model inputs out: the feature handling of the `ctr` recipe, for any model.

features = Features.fit("train.csv", label="click")
model = nn.Sequential(FieldVectors(features.layout, 16), nn.Flatten(), nn.Linear(len(features.fields) * 16, 1))
jl.fit(model, features.loss, features.encode("train.csv"), ...)
"""

from typing import TYPE_CHECKING

from jagline.util._lazy import lazy_exports

if TYPE_CHECKING:
    from jagline.features._features import Features
    from jagline.features._field_vectors import FieldVectors
    from jagline.features._layout import Layout
    from jagline.features._options import FeatureOptions

__all__ = ["FeatureOptions", "Features", "FieldVectors", "Layout"]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "_features": ["Features"],
            "_field_vectors": ["FieldVectors"],
            "_layout": ["Layout"],
            "_options": ["FeatureOptions"],
        },
    )

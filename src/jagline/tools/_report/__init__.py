"""One HTML page about runs, drawn from their folders alone: it needs neither torch nor a recipe. Start at `_page`."""

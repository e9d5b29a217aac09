"""The one pipeline under the recipes: from a preprocessor, a hold-out rule and a task to all of the commands."""

"""What all recipes share: the recipe protocol, and packing, training, continuing and scoring by it."""

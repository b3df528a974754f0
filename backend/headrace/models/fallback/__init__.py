"""Models with no family here: transformers' own modules, over our paged attention."""

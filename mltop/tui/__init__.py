"""The Textual app. It is handed a feed."""

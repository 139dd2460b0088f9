"""One run and its folder: its arm, its config, its data, and what it stores."""

"""What only a GPU host can see of itself: its cards, its engine processes and their model files."""

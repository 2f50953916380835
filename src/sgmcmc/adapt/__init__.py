"""What a warm-up learns, and what `Auto` chooses."""

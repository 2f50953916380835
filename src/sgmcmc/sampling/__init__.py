"""One run, put together from its settings, then stored, watched and judged. It knows no Trainer."""

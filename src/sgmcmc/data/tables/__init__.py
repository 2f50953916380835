"""From a user's file to a design matrix: cells, then columns of numbers, dates or categories, then features."""

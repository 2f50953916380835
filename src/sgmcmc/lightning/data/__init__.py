"""The user's loaders: which rows they serve, what each batch weighs, and how to read them again."""

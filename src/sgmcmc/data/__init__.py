"""DataModules whose data stay in tensors. They know no model."""

"""The bundled models. They know no sampler."""

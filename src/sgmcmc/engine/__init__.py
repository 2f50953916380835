"""The chains' state, plan, potential, noise and steps. It knows no Trainer."""

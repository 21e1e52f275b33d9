"""Loading and saving models and checkpoints."""

"""The inputs that models run on: the user's, and generated ones."""

"""Comparing models by running them: validate and bisect."""

"""Other spellings of ops that cannot be sliced as they are."""

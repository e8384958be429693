"""What follows from a graph without a run: shapes, memory footprint, costs, scopes and tags."""

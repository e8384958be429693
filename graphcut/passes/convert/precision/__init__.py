"""Models in smaller types. Each scheme lists its layers, and builds any mix of them."""

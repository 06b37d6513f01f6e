"""What runs inside a worker. Each function sets up one contender and returns its measure."""

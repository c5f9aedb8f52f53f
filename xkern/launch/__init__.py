"""Launch plans, and the framework-free ways to compile and interpret them."""

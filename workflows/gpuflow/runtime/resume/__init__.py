"""What an unfinished result remembers, and whether it can be trusted."""

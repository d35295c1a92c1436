"""What a task does, wherever it runs."""

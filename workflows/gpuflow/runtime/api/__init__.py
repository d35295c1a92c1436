"""What a job's author writes against."""

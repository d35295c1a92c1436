"""What the pictures of every family share."""

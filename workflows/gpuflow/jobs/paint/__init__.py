"""Region labelling, and painting line art from keys."""

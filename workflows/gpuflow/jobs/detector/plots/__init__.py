"""Pictures of pedestals, histograms and fits."""

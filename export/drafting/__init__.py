"""Turn each graph of the original into verified files of the bundle, still in memory."""

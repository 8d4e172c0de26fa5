"""Run one graph on one device, within that device's budget."""

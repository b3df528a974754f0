"""Where models are kept: the hub, folders and exports."""

"""The APIs that clients speak, each translated to a Job and back."""

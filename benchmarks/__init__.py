"""Speed measurements. docs/performance.md has the method and the current figures."""

"""What only FlowEO needs: the test with a frozen model."""

"""`splitwire edge`: cameras in, detections out. docs/edge.md is its manual."""

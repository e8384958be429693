"""Models and manifests on disk: the wire format, reading, and safe writes."""

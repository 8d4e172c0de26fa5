"""The bundle on disk: its manifest, its graphs' files, and writing it safely."""

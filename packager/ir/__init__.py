"""The graph: typed, with fixed or ranged shapes and explicit layouts."""

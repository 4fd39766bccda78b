"""The bundled rules, shipped as `rewriter.rules`."""

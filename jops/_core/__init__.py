"""The machinery that every op uses: shape rules, dispatch, the `Op` primitive and the implementation registry."""

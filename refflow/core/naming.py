"""The name by which dtypes, sizes and layouts say whose they are, as in `refflow.float32`."""

package = "refflow"  # `compat` makes it "torch", since libraries parse these texts

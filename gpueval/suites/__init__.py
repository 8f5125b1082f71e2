"""One module for each benchmark family, joining its data set, its runner and its protocol."""

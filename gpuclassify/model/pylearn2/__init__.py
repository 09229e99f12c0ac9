"""pylearn2 models, as pickles and as Theano's zip dumps, read without either library."""

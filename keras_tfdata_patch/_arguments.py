def check_positional(layer, args):
    pass

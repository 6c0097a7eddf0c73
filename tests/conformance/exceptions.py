def marks(case, mode):
    return []


class NotInKerasError(Exception):
    pass

"""An object that a checkpoint knows only by its state_dict."""


class Stateful:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state

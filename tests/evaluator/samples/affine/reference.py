def run(x, gain, bias):
    return x * gain + bias

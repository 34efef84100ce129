# The strictest rules: code that users generate from these files has to keep compiling too.
version: v2
breaking:
  use:
    - FILE

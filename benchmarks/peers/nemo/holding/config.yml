models:
  - {type: main, engine: openai, model: vlm}
passthrough: true
rails:
  config:
    regex_detection:
      output:
        patterns: [BAD]
  output:
    flows: [regex check output]
    streaming: {enabled: true, stream_first: false}

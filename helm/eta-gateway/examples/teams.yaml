# Three teams on one release. Its Secret holds chat:KEY,support:KEY,batch:KEY. See docs/teams.md.
gateway:
  settings:
    # To standard output. It holds users' text.
    ETA_REVIEW_LOG: "-"
  policies:
    support:
      rule: post
      on_flag: refuse
    batch:
      on_flag: error
      max_requests: 64
      review: false

global:
  scrape_interval: 5s

scrape_configs:
  - job_name: batchfeed
    # For servers with tokens, mount a file that holds one with the role `observe`:
    # authorization:
    #   credentials_file: /run/secrets/batchfeed_token
    static_configs:
      # Those that are not running show as down, and do no harm.
      - targets: [server:8750, server-a:8750, server-b:8750]

# mcpg in front of the benchmark's server. It reports no usage, and neither audits, logs nor limits calls.
gateway:
  server:
    bind_address: 127.0.0.1:$port
    anonymous_rate_limit_per_min: 0
    unary_json_fast_path: true  # off by default; mcpg is measured at its fastest
usage_reporting:
  enabled: false
governance:
  audit:
    enabled: false
observability:
  logs:
    level: warn
mcp:
  federations:
    - name: up
      upstream:
        url: $upstream
        protocol_version: "2026-07-28"
        upstream_safety:
          allow_private_backends: true
          allow_insecure_http: true
      response:
        max_response_bytes: 33554432  # as in eragate; the default of 2 MiB refuses the largest result
      naming:
        tool_prefix: ""
      governance:
        minimum_trust: unauthenticated

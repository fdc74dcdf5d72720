# Two replicas on Valkey, behind nginx. In a clone:
#
#     (umask 077; for name in CLIENT_TOKEN REDIS_PASSWORD; do
#         echo "$name=$(openssl rand -hex 32)"; done > config/.env)
#     echo SERVER_URL=http://notes.internal:9000/mcp >> config/.env
#     docker compose --file config/compose.yaml up --build --wait
#
# Compose takes these variables from the environment, or else from config/.env.
# A client connects to http://127.0.0.1:8080/mcp, and sends CLIENT_TOKEN as its bearer token.
# Inside a container, 127.0.0.1 is the container: SERVER_URL needs an address that the replicas can reach.
# If the server wants a bearer token, set SERVER_TOKEN.
#
# The port has no TLS, so it is published only to this machine. To serve others, put nginx.conf in front of
# it, and set PUBLIC_URL=https://mcp.example.com.

name: eragate

x-replica: &replica
  build:
    context: ..
    dockerfile: Containerfile
  command: [serve, --config, /etc/eragate/eragate.toml]
  volumes:
    - ./replicas.toml:/etc/eragate/eragate.toml:ro
  # ERAGATE_* variables beat the file.
  environment:
    ERAGATE_STORE: redis://valkey:6379/0
    ERAGATE_UPSTREAMS__MAIN__URL: ${SERVER_URL:?the URL of your MCP server}
    ERAGATE_UPSTREAMS__MAIN__TOKEN_ENV: ${SERVER_TOKEN:+SERVER_TOKEN}
    ERAGATE_HTTP__PUBLIC_URL: ${PUBLIC_URL:-http://127.0.0.1:8080}
    ERAGATE_AUTH__MODE: tokens
    ERAGATE_AUTH__TOKENS_ENV__CLIENT: CLIENT_TOKEN
    CLIENT_TOKEN: ${CLIENT_TOKEN:?the token that clients will send}
    REDIS_PASSWORD: &password ${REDIS_PASSWORD:?a password for Valkey}
    SERVER_TOKEN: ${SERVER_TOKEN:-}
  depends_on: [valkey]
  # Longer than limits.drain_seconds. After Docker's default of 10 s, running calls would be killed.
  stop_grace_period: 35s
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  replica-1:
    <<: *replica
    networks: { default: { ipv4_address: 172.29.80.11 } }

  replica-2:
    <<: *replica
    networks: { default: { ipv4_address: 172.29.80.12 } }

  valkey:
    image: docker.io/valkey/valkey:9
    # docs/production.md gives the reason for each option.
    command: [valkey-server, --requirepass, *password, --appendonly, "yes", --appendfsync, always,
              --maxmemory, 1gb, --maxmemory-policy, noeviction]
    volumes:
      - sessions:/data
    restart: unless-stopped

  balancer:
    image: docker.io/library/nginx:stable
    volumes:
      - ./nginx-main.conf:/etc/nginx/nginx.conf:ro
      - ./balancer.conf:/etc/nginx/conf.d/default.conf:ro
    ports:
      - 127.0.0.1:8080:8080
    depends_on: [replica-1, replica-2]
    # Compose stops the balancer first, and it carries the calls that are still running.
    stop_grace_period: 35s
    restart: unless-stopped

# nginx looks a name up only when it starts, so the replicas have fixed addresses, which balancer.conf lists.
networks:
  default:
    ipam:
      config:
        - subnet: 172.29.80.0/24
          ip_range: 172.29.80.128/25
          gateway: 172.29.80.1

volumes:
  sessions:

# Keys and policies from teams/keys and teams/policies.toml, which may change while it runs:
#   docker compose -f docker-compose.yml -f docker-compose.teams.yml up
# See docs/teams.md.

services:
  gateway:
    environment:
      ETA_API_KEYS_FILE: /etc/eta/keys
      ETA_POLICIES: /etc/eta/policies.toml
    # The folder, since a mounted file would stay the old one when an editor replaces it.
    volumes:
      - { type: bind, source: ./teams, target: /etc/eta, read_only: true, bind: { create_host_path: false } }

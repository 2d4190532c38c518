# The steps of install-cpu.sh. This file has not been built. docs/deploying.md has the commands.
FROM mambaorg/micromamba:2
USER root
COPY . /tmp/source
RUN cd /tmp/source && deploy/install-cpu.sh /opt/kspd && micromamba clean --all --force-pkgs-dirs --yes && rm -rf /tmp/source
USER $MAMBA_USER
ENV PATH=/opt/kspd/bin:$PATH
EXPOSE 8000
ENTRYPOINT ["kspd"]
CMD ["serve", "/data/index", "--host", "0.0.0.0"]

IS_SET || { note 'sysctl 'PATH" $(cat PATH)"; printf '%s\n' VALUE >PATH; }
